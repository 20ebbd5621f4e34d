"""Expert parallelism in other libraries' trainers. Each module imports the library of its name."""
