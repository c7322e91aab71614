//! Every interleaving of a few runs over the machine.
