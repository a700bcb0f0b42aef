package refresh

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/netlist"
	"github.com/berth/berth/internal/version"
)

// download reads the list at a URL. Its errors have no key that is in the URL.
func download(ctx context.Context, address string) (none api.NetworkSet, err error) {
	shown := api.RedactURL(address)
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, address, nil)
	if err != nil {
		return none, fmt.Errorf("%s cannot be requested", shown)
	}
	req.Close = true // the next request is far off
	req.Header.Set("User-Agent", "berth/"+version.String())
	resp, err := (&http.Client{CheckRedirect: checkRedirect}).Do(req)
	if withURL, ok := errors.AsType[*url.Error](err); ok {
		err = withURL.Err
	}
	if err != nil {
		return none, fmt.Errorf("%s: %w", shown, err)
	}
	defer func() { _ = resp.Body.Close() }()
	switch {
	case resp.StatusCode != http.StatusOK:
		return none, fmt.Errorf("%s answers %d %s", shown, resp.StatusCode, http.StatusText(resp.StatusCode))
	case resp.ContentLength > api.MaxListBytes:
		return none, fmt.Errorf("%s: the list is larger than the limit of %d MiB", shown, api.MaxListBytes>>20)
	}
	body := &lastByte{Reader: resp.Body}
	list, err := netlist.Read(shown, body)
	// Where only the end of the connection ends the body, nothing else shows a cut.
	unframed := resp.ProtoMajor == 1 && resp.ContentLength < 0 && len(resp.TransferEncoding) == 0 && !resp.Uncompressed
	if err == nil && unframed && !bytes.ContainsAny(body.last[:], "\r\n") {
		return none, fmt.Errorf("%s: the list may be cut off, since it has no stated length and ends within a line", shown)
	}
	return list, err
}

// checkRedirect lets only a list on loopback lead to loopback, and so to plain HTTP.
func checkRedirect(next *http.Request, earlier []*http.Request) error {
	const maxRedirects = 5
	next.Header.Del("Referer") // it would have the key
	toLoopback := api.IsLoopbackHost(next.URL.Hostname())
	switch {
	case len(earlier) > maxRedirects:
		return fmt.Errorf("there are over %d redirects", maxRedirects)
	case toLoopback && !api.IsLoopbackHost(earlier[len(earlier)-1].URL.Hostname()):
		return errors.New("it redirects to loopback, which is not followed")
	case !toLoopback && next.URL.Scheme != "https":
		return fmt.Errorf("it redirects to %.100s, and http is taken only on loopback", api.RedactURL(next.URL.String()))
	}
	return nil
}

// lastByte remembers the last byte that was read.
type lastByte struct {
	io.Reader
	last [1]byte
}

func (r *lastByte) Read(into []byte) (int, error) {
	n, err := r.Reader.Read(into)
	if n > 0 {
		r.last[0] = into[n-1]
	}
	return n, err
}
