apiVersion: v2
name: outrider
description: A speculative decoding server, with the same output as plain decoding, sooner
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
