"""From pictures to the rows that stand in for their tokens. Pillow is imported only when a picture comes."""
