"""Special functions of real numbers, with the names and arguments of `scipy.special`.

They broadcast, take integers as floats, and have derivatives of any order by every argument.
Outside its domain a function is NaN.
"""

from abstract_api._array.namespace import erf as erf, erfc as erfc
from abstract_api._support.public_paths import export_all as _export_all
from abstract_api.special._bessel import i0e as i0e, i1e as i1e
from abstract_api.special._gamma import (
    betaln as betaln,
    digamma as digamma,
    gammaln as gammaln,
    polygamma as polygamma,
)
from abstract_api.special._incomplete import (
    betainc as betainc,
    gammainc as gammainc,
    gammaincc as gammaincc,
)
from abstract_api.special._logistic import (
    expit as expit,
    logit as logit,
    xlog1py as xlog1py,
    xlogy as xlogy,
)
from abstract_api.special._normal import (
    erfcx as erfcx,
    erfinv as erfinv,
    log_ndtr as log_ndtr,
    ndtr as ndtr,
    ndtri as ndtri,
)

_export_all(globals())
