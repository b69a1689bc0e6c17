version: 1
clusterName: lab
role: control-plane
endpoint: api.lab.test:6443
expires: "2026-12-27T14:17:56Z"
token: 1ba4b5.5cc8d8565ad806d9
caPins:
- sha256:93d9e5015c8fb2922daa0d481f2fc2aef1472af2049df5e4288bdd04ca076c2b
certificateKey: 2e1297cad2b23907e8782e862062d91da3a99bda485b2d2e1c9326a0c40d0170
