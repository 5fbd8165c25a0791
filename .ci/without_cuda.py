"""Let torch's CUDA wheel, installed with --no-deps, run on the CPU without NVIDIA's libraries.

Those take gigabytes, and torch cannot be imported unless they load. So each becomes a stub whose
functions all answer "no device". It needs Linux, a C compiler and binutils.
"""

import re
import subprocess
import sysconfig
from pathlib import Path

FOLDER = Path(sysconfig.get_path("platlib"), "torch", "lib")
LIBRARY = re.compile(r"NEEDED\s+(lib(?:cu|nv|nccl)\S+)")
SYMBOL = re.compile(r"\*UND\*\s+\S+\s+(?:\((\S+)\)|Base)?\s+(_*(?:cu|nv|nccl)\w+)$", re.MULTILINE)
NO_DEVICE = 100

headers = subprocess.check_output(["objdump", "-p", "-T", *FOLDER.glob("*.so")], text=True)
symbols = set(SYMBOL.findall(headers))
for library in set(LIBRARY.findall(headers)):
    version = re.search(rf"required from {re.escape(library)}:\n.* (\S+)\n", headers)
    tag = version[1] if version else ""
    names = [name for wanted, name in symbols if wanted == tag]
    script = FOLDER / f"{library}.map"
    script.write_text(f"{tag} {{ global: *; }};")
    options = "-shared", "-fPIC", f"-Wl,-soname={library},--version-script={script}"
    source = "".join(f"long {name}(void) {{ return {NO_DEVICE}; }}\n" for name in names)
    command = "cc", *options, "-o", FOLDER / library, "-xc", "-"
    subprocess.run(command, input=source, text=True, check=True)
