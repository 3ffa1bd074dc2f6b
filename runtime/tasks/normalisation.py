"""Values of `normalisation` in the model metadata. Model files store these strings; see docs/model-format.md."""

NO_NORMALISATION = "none"
ZSCORE, SIGNED_ZSCORE = "zscore", "oriented"
WHITENED_FULL_RANK, WHITENED_FULL_RANK_RESTORING = "whitened", "restoring"
WHITENED_LOW_RANK, WHITENED_LOW_RANK_RESTORING = "factored", "factored-restoring"
LOCAL_GAIN, LOCAL_GAIN_RESTORING = "local", "local-restoring"
VIEWS, SUBDIVIDED_VIEWS = "views", "subdivided-views"
