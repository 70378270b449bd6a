import os

# nbval's kernels inherit this. Progress bars would differ from the saved outputs.
os.environ["TQDM_DISABLE"] = "1"
