# One image with all programs, for the Helm chart:
#
#   docker build -t berth:0.1.0 --build-arg VERSION=0.1.0 .
FROM --platform=$BUILDPLATFORM golang:1.26 AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
ARG TARGETOS TARGETARCH VERSION
RUN CGO_ENABLED=0 GOOS=$TARGETOS GOARCH=$TARGETARCH go build -trimpath \
    -ldflags "-s -w -X github.com/berth/berth/internal/version.release=$VERSION" \
    -o /out/ ./cmd/berth ./cmd/berth-kube
RUN CGO_ENABLED=0 GOOS=$TARGETOS GOARCH=$TARGETARCH go build -C cmd/berth-cloud -trimpath \
    -ldflags "-s -w -X github.com/berth/berth/internal/version.release=$VERSION" \
    -o /out/ .

FROM scratch
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /out/ /usr/local/bin/
ENV PATH=/usr/local/bin
USER 65532:65532
ENTRYPOINT ["berth"]
