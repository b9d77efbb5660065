"""From a policy to a graph: each layer's type is planned as data, and then written once."""
