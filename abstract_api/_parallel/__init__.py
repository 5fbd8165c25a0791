"""`ab.parallel`: one context that runs each op on several."""
