//! Reduces a trace to what a screen can show.
