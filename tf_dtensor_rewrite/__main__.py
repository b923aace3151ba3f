"""`python -m tf_dtensor_rewrite` is the `tf-dtensor-rewrite` command."""

from tf_dtensor_rewrite.cli.main import run

if __name__ == "__main__":
    run()
