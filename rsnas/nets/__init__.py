"""Operations, cells, genotypes and the named nets."""
