"""Fitting labels and periods to activations, with a control. No model is needed here."""
