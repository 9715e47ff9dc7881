"""What every layer needs: dtypes, argument checks, loaders, files and torch's internals."""
