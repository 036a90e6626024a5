version: 1
adapters:
- name: sql
  path: /adapters/sql-2024-06
  baseModel: llama-3-8b
  minCopies: 2
