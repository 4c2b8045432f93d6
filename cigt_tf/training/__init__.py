"""Training: `fit_network` fits a config on loaded data, and `train_run` stores that as a run."""
