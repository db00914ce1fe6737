"""Finds models in the catalog and on the hub, and describes them before they are downloaded."""
