"""The terminal UI. It uses only gpuscope's public interface, so all that it shows can be scripted.

A screen is a `Page` in `pages/`, listed in `pages.PAGES`. It is made of the `Drawing`s in
`widgets/`, and fills them from a `Scope` through `jobs`, off the thread that answers keys.
"""
