"""EAGLE and EAGLE-3 heads: small decoders that draft from the target's hidden states."""
