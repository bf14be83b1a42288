"""Code trees and the hierarchical softmax."""
