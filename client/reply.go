package client

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"reflect"
	"strconv"
	"strings"
	"time"

	"github.com/go-json-experiment/json"

	"github.com/berth/berth/api"
)

// failure is an attempt that another server, or a later try, may do better.
type failure struct {
	err        error
	uncertain  bool // the server may have carried out the request
	retryAfter time.Duration
}

func (f *failure) Error() string { return f.err.Error() }
func (f *failure) Unwrap() error { return f.err }

func transportFailure(server string, err error) *failure {
	if f, ok := errors.AsType[*failure](err); ok {
		return f
	}
	if _, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		return &failure{err: fmt.Errorf("cannot trust %s: %w; %s", server, err, certificateAdvice(err))}
	}
	op, ok := errors.AsType[*net.OpError](err)
	neverSent := ok && (op.Op == "dial" || op.Op == "proxyconnect")
	return &failure{err: fmt.Errorf("cannot reach a Berth server at %s: %w", server, err), uncertain: !neverSent}
}

func certificateAdvice(err error) string {
	if invalid, ok := errors.AsType[x509.CertificateInvalidError](err); ok && invalid.Reason == x509.Expired {
		return "renew that certificate on the server, as with berth tls init, or correct this host's clock"
	}
	if _, ok := errors.AsType[x509.HostnameError](err); ok {
		return "call the server by a name in its certificate, or add this one: berth tls init --host"
	}
	return "give the CA that signed its certificate"
}

func succeeded(status int) bool { return status/100 == 2 }

// readReply decodes a success into out. With a nil out it expects no content.
func readReply(server string, resp *http.Response, out any) error {
	if !succeeded(resp.StatusCode) {
		return readRefusal(server, resp)
	}
	body, err := io.ReadAll(resp.Body)
	if err != nil {
		return transportFailure(server, fmt.Errorf("reading the reply: %w", err))
	}
	if out == nil && resp.StatusCode == http.StatusNoContent {
		return nil
	}
	// Each of Berth's replies sets some field. Another program's JSON sets none.
	if out == nil || json.Unmarshal(body, out) != nil || reflect.ValueOf(out).Elem().IsZero() {
		return foreignReply(server, resp.StatusCode, body)
	}
	return nil
}

// readRefusal returns Berth's own refusal, or a failure if it is worth trying again.
func readRefusal(server string, resp *http.Response) error {
	body := readStart(resp)
	problem := &api.Error{}
	err := json.Unmarshal(body, problem)
	if err != nil || problem.Code == "" || problem.Status != resp.StatusCode {
		return foreignReply(server, resp.StatusCode, body)
	}
	if resp.StatusCode != http.StatusServiceUnavailable {
		return problem
	}
	seconds, _ := strconv.Atoi(resp.Header.Get("Retry-After"))
	return &failure{err: problem, uncertain: problem.Code == api.CodeOutcomeUnknown, retryAfter: time.Duration(seconds) * time.Second}
}

// readStart reads as much of a body as could be a refusal. If the body is cut
// short, the status still says enough.
func readStart(resp *http.Response) []byte {
	body, _ := io.ReadAll(io.LimitReader(resp.Body, api.MaxRequestBytes))
	return body
}

// foreignReply is an answer from a proxy, or from some other program. One that
// redirects or refuses a request has not passed it on.
func foreignReply(server string, status int, body []byte) *failure {
	return &failure{
		err: fmt.Errorf("%s answered %d %s without a Berth reply; check the server's URL and any proxy in front of it: %.200q",
			server, status, http.StatusText(status), strings.TrimSpace(string(body))),
		uncertain: succeeded(status) || status >= http.StatusInternalServerError,
	}
}
