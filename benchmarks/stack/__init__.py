"""A simulated Kubernetes stack of any size, loaded into real servers."""
