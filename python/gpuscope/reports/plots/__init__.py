"""Pictures for `--plot`. Only these modules use matplotlib, and they load it when they draw."""
