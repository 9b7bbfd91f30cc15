"""The rule API, the rule table and the transformations that use them."""
