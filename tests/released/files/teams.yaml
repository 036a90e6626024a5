version: 1
teams:
- name: search
  keys: [sk-search-example]
  priority: 10
  models: [base, sql]
  tokensPerMinute: 600000
- name: batch
  keys: [sk-batch-example]
  priority: -1
  maxOpenRequests: 32
