"""Any causal language model that Transformers has built in, as a `StagedModel`."""
