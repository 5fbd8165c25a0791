"""Run by test_array_api_libraries.py: each call must give our tensors, with NumPy's values."""

import numpy as np
import sklearn
from scipy import cluster, fft, integrate, signal, special, stats
from sklearn import (
    decomposition,
    discriminant_analysis,
    linear_model,
    metrics,
    mixture,
    preprocessing,
)

import abstract_api as ab

CALLS = [
    lambda x, y: fft.rfft(x, axis=0),
    lambda x, y: special.softmax(x, axis=1),
    lambda x, y: special.logsumexp(x),
    lambda x, y: stats.zscore(x),
    lambda x, y: stats.skew(x),
    lambda x, y: stats.ttest_ind(x[:, 0], x[:, 1]).pvalue,
    lambda x, y: integrate.trapezoid(x, axis=0),
    lambda x, y: signal.fftconvolve(x[:, 0], x[:5, 1]),
    lambda x, y: cluster.vq.whiten(x),
    lambda x, y: preprocessing.StandardScaler().fit_transform(x),
    lambda x, y: preprocessing.MinMaxScaler().fit_transform(x),
    lambda x, y: decomposition.PCA(2, svd_solver="full").fit_transform(x),
    lambda x, y: linear_model.Ridge(solver="svd").fit(x, x[:, 0] ** 2).predict(x),
    lambda x, y: discriminant_analysis.LinearDiscriminantAnalysis().fit(x, y).predict_proba(x),
    lambda x, y: metrics.pairwise.cosine_similarity(x),
    # It adds the regularisation by assigning through a slice.
    lambda x, y: mixture.GaussianMixture(reg_covar=10, init_params="random").fit(x).covariances_,
]

data = np.random.default_rng(0).normal(size=(40, 4)), np.arange(40) % 3
expected = [call(*data) for call in CALLS]
for name in ("numpy", "torch:cpu"):
    with ab.context(name) as device, sklearn.config_context(array_api_dispatch=True):
        for call, value in zip(CALLS, expected, strict=True):
            found = call(*map(ab.asarray, data))
            assert isinstance(found, ab.Tensor)
            assert found.device is device
            np.testing.assert_allclose(found, value, rtol=1e-7, atol=1e-9)
    print(name)
