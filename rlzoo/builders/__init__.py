"""From options and spaces to the plain numbers and layers that the blocks of `rlzoo.nn` take."""
