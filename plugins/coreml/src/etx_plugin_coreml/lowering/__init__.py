"""This package chooses the operators that Core ML gets, and converts each partition to a Core ML model."""
