"""The public faces: Session, summary, formula and Report."""
