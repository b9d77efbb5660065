"""The search for the fastest policy within a budget. docs/architecture.md has the data flow."""
