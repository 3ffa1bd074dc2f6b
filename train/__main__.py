"""Entry point of `python -m jvs.train`, which torchrun uses to launch jvs-train."""

from jvs.train.cli.train import main

if __name__ == "__main__":
    main()
