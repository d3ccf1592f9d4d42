# thd, or bshd for a model that cannot run it.
layout: thd
fallback: true
