package adapter

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/berth/berth/internal/yamldoc"
)

const maxJobBytes = yamldoc.MaxBytes

// jobTimeout is how long Nomad may take over a job. Planning a large one is slow.
const jobTimeout = 5 * time.Minute

// readBody answers the caller itself if it fails.
func readBody(w http.ResponseWriter, r *http.Request) ([]byte, error) {
	body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, maxJobBytes))
	if _, tooLarge := errors.AsType[*http.MaxBytesError](err); tooLarge {
		http.Error(w, fmt.Sprintf("berth: the job is larger than the limit of %d MiB", maxJobBytes>>20), http.StatusRequestEntityTooLarge)
	} else if err != nil {
		http.Error(w, "berth: reading the job: "+err.Error(), http.StatusBadRequest)
	}
	return body, err
}

// reply is an HTTP response that is held back, so that it can be judged and changed.
type reply struct {
	status int
	header http.Header
	body   bytes.Buffer
}

func (r *reply) Header() http.Header            { return r.header }
func (r *reply) WriteHeader(status int)         { r.status = status }
func (r *reply) Write(data []byte) (int, error) { return r.body.Write(data) }

func textReply(status int, text string) *reply {
	r := &reply{header: http.Header{}}
	http.Error(r, text, status)
	return r
}

func jsonReply[T any](value T) *reply {
	r := &reply{status: http.StatusOK, header: http.Header{"Content-Type": {"application/json"}}}
	if err := json.NewEncoder(r).Encode(value); err != nil {
		return textReply(http.StatusInternalServerError, err.Error())
	}
	return r
}

func (r *reply) writeTo(w http.ResponseWriter) {
	r.header.Del("Content-Length")
	maps.Copy(w.Header(), r.header)
	w.WriteHeader(r.status)
	_, _ = r.body.WriteTo(w) // a caller that has gone needs no reply
}

// addWarnings puts Berth's after Nomad's own, where the nomad program prints them.
func (r *reply) addWarnings(warnings []string) {
	var document object
	if exactDecoder(r.body.Bytes()).Decode(&document) != nil || document == nil {
		return
	}
	document.set("Warnings", strings.TrimSpace(strings.TrimSpace(document.text("Warnings"))+"\n* berth: "+strings.Join(warnings, "\n* berth: ")))
	if body, err := document.encode(); err == nil {
		r.body = *bytes.NewBuffer(body)
	}
}

// send gives Nomad the caller's request with another body.
func (s *submission) send(body []byte) *reply { return s.call(s.request.Method, *s.request.URL, body) }

// ask makes another request in the caller's name, in the job's namespace and region.
func (s *submission) ask(method, path string, body []byte) *reply {
	query := url.Values{}
	for key, value := range map[string]string{"namespace": s.job.view.Namespace, "region": cmp.Or(s.request.URL.Query().Get("region"), s.job.view.Region)} {
		if value != "" {
			query.Set(key, value)
		}
	}
	return s.call(method, url.URL{Path: path, RawQuery: query.Encode()}, body)
}

// call waits for Nomad's answer even if the caller leaves, since the reservations depend on it.
func (s *submission) call(method string, target url.URL, body []byte) *reply {
	// A context without the server's values also keeps the relay from aborting the handler when a reply breaks off.
	ctx, cancel := context.WithTimeout(context.Background(), jobTimeout)
	defer cancel()
	request := s.request.Clone(ctx)
	request.Method, request.URL = method, &target
	request.Body, request.ContentLength, request.TransferEncoding = io.NopCloser(bytes.NewReader(body)), int64(len(body)), nil
	request.Header.Del("Accept-Encoding")
	request.Header.Del("Expect")
	answer := &reply{header: http.Header{}}
	s.relay(answer, request)
	return answer
}
