"""Networks of Flax: Brax's, and those that CleanRL, purejaxrl and their kin lay out."""
