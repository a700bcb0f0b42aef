package relay

import (
	"errors"
	"io"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

var errSilent = errors.New("it sent no response")

// reason is why a server did not take a stream. Another may, whatever the reason: a server that is
// cut off from the others knows no new token, and rejects it as it does a wrong one.
type reason string

const (
	full        reason = "full"
	unavailable reason = "unavailable"
	silent      reason = "silent"
	// rejected is any other status.
	rejected reason = "rejected"
)

func reasonOf(err error) reason {
	switch code := status.Code(err); {
	case errors.Is(err, errSilent):
		return silent
	case code == codes.Unavailable || errors.Is(err, io.EOF):
		return unavailable
	// gRPC gives a message past a size limit the same code as a full server.
	case code == codes.ResourceExhausted && !strings.Contains(err.Error(), "larger than max"):
		return full
	}
	return rejected
}

func refusedToken(err error) bool {
	return status.Code(err) == codes.Unauthenticated || status.Code(err) == codes.PermissionDenied
}

// refusal names the server that an error came from.
type refusal struct {
	server string
	err    error
}

func (r *refusal) Unwrap() error { return r.err }

func (r *refusal) Error() string {
	return r.server + ": " + withTLSAdvice(status.Convert(r.err).Message())
}

// withTLSAdvice adds what to change to the text of a TLS error. It goes by the
// text, since gRPC keeps nothing else of a failed handshake.
func withTLSAdvice(text string) string {
	has := func(part string) bool { return strings.Contains(text, part) }
	switch {
	case has("does not look like a TLS handshake"), has("HTTP response to HTTPS client"):
		return text + "; that port has no TLS: use the one that has, or write http://HOST:PORT for a loopback server"
	case has("x509: certificate signed by unknown authority"):
		return text + "; give the CA that signed its certificate with --ca-file"
	case has("x509: certificate is valid for"), has("x509: certificate is not valid for any names"), has("x509: cannot validate certificate for"):
		return text + "; give a name that its certificate holds with --server-name, such as server.dc1.consul"
	case has("deadline exceeded"), has("i/o timeout"):
		return text + "; it takes connections but does not answer: see whether it hangs, and whether this is its gRPC port"
	case has("x509: certificate has expired"):
		return text + "; renew the server's certificate, or set this host's clock"
	case has("remote error: tls:") && has("certificate"):
		return text + `; it wants a client certificate from its own CA: give --cert-file and --key-file ("consul tls cert create -client" makes them)`
	}
	return text
}
