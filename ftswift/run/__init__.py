"""The lifecycle of any training run: check the input, open the folder, load, train and finish."""
