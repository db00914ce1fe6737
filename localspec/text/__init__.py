"""Between text and tokens: templates on the way in; UTF-8, stops and reasoning on the way out."""
