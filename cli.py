"""Runs the `onnxgrad` command from a checkout."""

from onnxgrad.cli import main

if __name__ == "__main__":
    main()
