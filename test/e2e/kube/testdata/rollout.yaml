apiVersion: argoproj.io/v1alpha1
kind: Rollout
metadata: {name: shop}
spec:
  template:
    metadata:
      labels: {app: shop}
    spec:
      containers:
      - name: web
        image: none
        ports:
        - name: http
          containerPort: 8080
        - name: metrics
          containerPort: 8080
