package pki

import (
	"context"
	"crypto/tls"
	"net"

	"google.golang.org/grpc/credentials"
)

// Credentials returns gRPC credentials that build makes anew for each handshake.
func (c Client) Credentials(build func(*tls.Config) credentials.TransportCredentials) credentials.TransportCredentials {
	return following{build(c()), func() credentials.TransportCredentials { return build(c()) }}
}

type following struct {
	credentials.TransportCredentials
	current func() credentials.TransportCredentials
}

func (f following) ClientHandshake(ctx context.Context, authority string, conn net.Conn) (net.Conn, credentials.AuthInfo, error) {
	return f.current().ClientHandshake(ctx, authority, conn)
}

func (f following) Clone() credentials.TransportCredentials { return f }
