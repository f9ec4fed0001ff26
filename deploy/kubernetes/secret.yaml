# The Secret's shape. It is empty so that no known token is ever in force: until it is filled, the
# server refuses to start. Make the real one from the files that `stepgate token` writes:
#     kubectl create secret generic stepgate-tokens --from-file="$HOME/.config/stepgate"
apiVersion: v1
kind: Secret
metadata:
  name: stepgate-tokens
type: Opaque
stringData:
  console.token: ""
  worker.token: ""
