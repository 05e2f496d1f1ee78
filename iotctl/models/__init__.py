"""Models: the registry, training, the decision rule, networks, trees and ensembles."""
