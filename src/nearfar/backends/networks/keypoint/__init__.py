"""The SFBR-PSortNet family: one network finds each object and gives it an ordering value."""
