"""What the app and the published pages show: filters, searches, and the neurons and heuristics that lead."""
