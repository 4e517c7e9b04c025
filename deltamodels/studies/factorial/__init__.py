"""The factorial study of d'Aquin, Nauer and Lieber (ICCBR 2022), with more factors and a control."""
