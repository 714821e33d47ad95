"""The built-in plugins. They use only what `forerun` exports, like any other package's."""
