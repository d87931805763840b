"""The policies behind `rlzoo.interop.sb3.policy`. No archive names these modules."""
