package cloudtest

import (
	"fmt"
	"io"
	"net/http"
	"strings"
)

// AWSFront passes EC2's calls on to moto, which neither throttles, nor pages, nor lists anything late.
type AWSFront struct {
	meter
	Moto   string
	Client *http.Client
	// listing is the last that was given out.
	listing []byte
}

func (a *AWSFront) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	a.mu.Lock()
	defer a.mu.Unlock()
	action := r.PostFormValue("Action")
	lists := strings.HasPrefix(action, "Describe")
	switch {
	case !a.admit():
		w.WriteHeader(http.StatusServiceUnavailable)
		fmt.Fprint(w, `<Response><Errors><Error><Code>RequestLimitExceeded</Code><Message>Request limit exceeded.</Message></Error></Errors><RequestID>1</RequestID></Response>`)
		return
	case lists && a.faults.Paged && !r.PostForm.Has("NextToken"):
		fmt.Fprintf(w, `<%sResponse><securityGroupInfo/><nextToken>more</nextToken></%[1]sResponse>`, action)
		return
	case lists && a.late():
		_, _ = w.Write(a.listing)
		return
	case !lists:
		a.countWrite(action == "CreateTags")
		a.stale = a.faults.Late
	}
	r.PostForm.Del("NextToken")
	status, body, err := a.forward(r)
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadGateway)
		return
	}
	if lists {
		a.listing = body
	}
	w.WriteHeader(status)
	_, _ = w.Write(body)
}

func (a *AWSFront) forward(r *http.Request) (status int, body []byte, err error) {
	next, err := http.NewRequest(http.MethodPost, a.Moto, strings.NewReader(r.PostForm.Encode()))
	if err != nil {
		return 0, nil, err
	}
	// moto tells the service and the region from the signature, and does not check it.
	next.Header = http.Header{"Authorization": r.Header["Authorization"], "Content-Type": r.Header["Content-Type"]}
	reply, err := a.Client.Do(next)
	if err != nil {
		return 0, nil, err
	}
	defer func() { _ = reply.Body.Close() }()
	body, err = io.ReadAll(reply.Body)
	return reply.StatusCode, body, err
}
