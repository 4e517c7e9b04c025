"""Operations on stored models: loading, case edits, promotion, export and import."""
