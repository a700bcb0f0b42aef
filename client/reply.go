package client

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strconv"

	"github.com/berth/berth/api"
)

// reply is what a call needs of a response.
type reply struct {
	status     int
	retryAfter string
	body       []byte
}

func succeeded(status int) bool { return status/100 == 2 }

// readReply reads all of a success, and as much of a refusal as could be Berth's.
func readReply(resp *http.Response) (answer reply, err error) {
	answer = reply{status: resp.StatusCode, retryAfter: resp.Header.Get("Retry-After")}
	if succeeded(answer.status) {
		answer.body, err = io.ReadAll(resp.Body)
	} else {
		answer.body, err = io.ReadAll(io.LimitReader(resp.Body, api.MaxRequestBytes))
	}
	if err != nil {
		err = fmt.Errorf("reading the reply: %w", err)
	}
	return answer, err
}

// nextReply reads from a connection, and reports whether that can carry another call.
func nextReply(from *bufio.Reader) (_ reply, reusable bool, _ error) {
	if _, err := from.Peek(1); err != nil {
		return reply{}, false, err
	}
	arrived, _ := from.Peek(from.Buffered())
	if answer, ok := usualReply(arrived); ok {
		_, err := from.Discard(len(arrived))
		return answer, true, err
	}
	for range 8 {
		resp, err := http.ReadResponse(from, nil) //nolint:bodyclose // Close would read a refusal to its end
		if err != nil {
			return reply{}, false, err
		}
		if resp.StatusCode/100 != 1 {
			answer, err := readReply(resp)
			whole := err == nil && (succeeded(answer.status) || len(answer.body) < api.MaxRequestBytes)
			return answer, whole && !resp.Close && from.Buffered() == 0, err
		}
	}
	return reply{}, false, errors.New("it sends only interim replies")
}

// usualReply recognises one whole success, worded exactly as Berth's server
// words it. Anything else is for net/http to parse.
func usualReply(data []byte) (answer reply, ok bool) {
	if data, ok = bytes.CutPrefix(data, []byte("HTTP/1.1 200 OK")); ok {
		answer.status = http.StatusOK
	} else if data, ok = bytes.CutPrefix(data, []byte("HTTP/1.1 201 Created")); ok {
		answer.status = http.StatusCreated
	}
	head, body, whole := bytes.Cut(data, []byte("\r\n\r\n"))
	want := strconv.AppendInt(append(make([]byte, 0, 96), "\r\nContent-Length: "...), int64(len(body)), 10)
	date, usual := bytes.CutPrefix(head, append(want, "\r\nContent-Type: application/json\r\nDate: "...))
	if !ok || !whole || !usual || bytes.IndexByte(date, '\n') >= 0 {
		return reply{}, false
	}
	answer.body = bytes.Clone(body)
	return answer, true
}
