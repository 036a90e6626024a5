apiVersion: v2
name: warmroute
description: Routes each LLM request to where its prefix and LoRA adapter are warm.
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.30.0-0"
