"""The measurements that the bundled model learns from: fetching and reading them."""
